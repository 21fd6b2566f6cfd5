"""The routes that list and change adapters."""

from fastapi import APIRouter

from tokenline.api.adapters import routes, vllm

router = APIRouter()
router.include_router(routes.router)
router.include_router(vllm.router)
