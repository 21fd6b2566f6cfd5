# bentoml deploy -f deploy/bentocloud-gpu.yaml
name: tokenline-gpu
bento: tokenline-gpu:latest # from `tokenline build MODEL --backend vllm --name tokenline-gpu`
access_authorization: true
secrets:
  - tokenline-keys # TOKENLINE_API_KEY and TOKENLINE_ADMIN_KEY
  - huggingface # HF_TOKEN
  - adapter-store # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION
envs:
  # Put your bucket's name here. Replicas share adapters through it.
  - { name: TOKENLINE_ADAPTER_STORE, value: "s3://my-bucket/tokenline" }
  - { name: TOKENLINE_MAX_NUM_SEQS, value: "128" }
  # An 8B model leaves about 4 GB of an L4, and each adapter slot of rank 64 takes 0.3 GB of that.
  # The context shrinks to what the rest holds, and the log says to how many tokens.
  - { name: TOKENLINE_VLLM_ARGS, value: '{"max_loras": 4}' }
services:
  tokenline:
    instance_type: gpu.l4.1
    deployment_strategy: RollingUpdate
    scaling:
      min_replicas: 1
      max_replicas: 4
      policy:
        scale_up_stabilization_window: 30
        scale_down_stabilization_window: 600 # a replica is slow to start, and holds warm prefixes
    config_overrides:
      traffic:
        # A target for scaling, not a limit. It lies below MAX_NUM_SEQS, so a burst joins the
        # running batch while the next replica starts.
        concurrency: 64
        external_queue: false # it would hold requests back from a batch that has room
        timeout: 3600
