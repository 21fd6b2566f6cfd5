"""The routes of the embedding model and of the rerank model."""

from fastapi import APIRouter

from tokenline.api.retrieval import embeddings, rerank

router = APIRouter(tags=["embeddings and rerank"])
router.include_router(embeddings.router)
router.include_router(rerank.router)
