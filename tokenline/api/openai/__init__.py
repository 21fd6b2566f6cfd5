"""OpenAI's completions and chat routes, with vLLM's usual extra fields."""

from fastapi import APIRouter

from tokenline.api.openai import chat, completions

router = APIRouter(tags=["OpenAI"])
router.include_router(chat.router)
router.include_router(completions.router)
