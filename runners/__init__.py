"""Token ids in, token ids out: each runner implements `tokenline.contract.Runner`."""
