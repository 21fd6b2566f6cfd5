"""What "equal" means: the shape of a batch changes rounding, so near ties may fall either way."""

import torch

NEAR_TIE = 1e-3


def reference_logprobs(model, prompt_ids, output_ids):
    """[len(output_ids), vocab]: the reference's distribution at each output position."""
    if model.config.is_encoder_decoder:
        decoder_ids = [model.generation_config.decoder_start_token_id, *output_ids[:-1]]
        logits = model(
            input_ids=torch.tensor([prompt_ids]), decoder_input_ids=torch.tensor([decoder_ids])
        ).logits[0]
    else:
        ids = torch.tensor([[*prompt_ids, *output_ids[:-1]]])
        logits = model(input_ids=ids).logits[0, len(prompt_ids) - 1 :]
    return logits.float().log_softmax(-1)


def assert_greedy(model, prompt_ids, output_ids, logprobs=None, tolerance=1e-3):
    """Each id is the reference's best, or within a near tie of it; logprobs agree if given."""
    assert output_ids
    expected = reference_logprobs(model, prompt_ids, output_ids)
    chosen = expected[torch.arange(len(output_ids)), list(output_ids)]
    behind = expected.max(-1).values - chosen
    assert behind.max() <= NEAR_TIE, f"token {behind.argmax()} is {behind.max():.4f} from the best"
    if logprobs is not None:
        torch.testing.assert_close(torch.tensor(logprobs), chosen, atol=tolerance, rtol=0)
