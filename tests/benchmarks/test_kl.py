import pytest
import torch

from benchmarks import kl


@pytest.mark.parametrize("vocab", [500, 501])
def test_the_divergence_from_a_saved_reference_is_torchs(tmp_path, vocab):
    generator = torch.Generator().manual_seed(0)
    windows = torch.arange(24).view(2, 12)
    plain = 4 * torch.randn(2, len(kl.scored_positions(12)), vocab, generator=generator)
    rounded = plain + 0.5 * torch.randn(plain.shape, generator=generator)
    kl.write_reference(tmp_path / "reference", windows, vocab, plain)

    def divergence(logits):
        return kl.mean_divergence(tmp_path / "reference", lambda ids: logits[ids[0] // 12])

    expected = torch.distributions.kl_divergence(
        torch.distributions.Categorical(logits=plain),
        torch.distributions.Categorical(logits=rounded),
    )
    assert divergence(rounded) == pytest.approx(float(expected.mean()), abs=1e-4)
    assert divergence(plain) == pytest.approx(0, abs=1e-4)
