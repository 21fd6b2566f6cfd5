"""OpenAI's completions, chat and models routes, with vLLM's usual extra fields."""

from fastapi import APIRouter

from tokenline.api.openai import chat, completions, models

router = APIRouter(tags=["OpenAI"])
router.include_router(chat.router)
router.include_router(completions.router)
router.include_router(models.router)
