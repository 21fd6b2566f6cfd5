service: "service:Tokenline"
# Named one by one: BentoML's default would also pack `.env`.
include:
  - /service.py
  - /pyproject.toml
  - /README.md
  - /tokenline/
  - /runners/
  - /adapters/*.py
exclude:
  - __pycache__/
python:
  # Dependencies come from pyproject.toml. A lock made here would pin this machine's torch.
  lock_packages: false
