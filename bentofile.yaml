# The image is described in tokenline/hosting/bento.py, from pyproject.toml's dependencies.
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
  - .*
envs:
  - { name: BENTOML_DO_NOT_TRACK, value: "true" }
