"""Real draft models in the runner, and those that it refuses."""

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from runners.pytorch.load import load_model
from runners.pytorch.runner import PyTorchRunner
from tests.runners.pytorch.test_runner import ids, job
from tests.support.models import save_tiny_model
from tests.support.toy import ToyModel
from tokenline.contract import RunnerConfig
from tokenline.errors import StartupError

WORDS = [f"word{index}" for index in range(512)]


def with_words(folder, words):
    vocabulary = WordLevel({word: id_ for id_, word in enumerate(words)})
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary)).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("draft_vocab_size", [510, 576])
async def test_a_draft_model_with_other_padding_drafts_and_changes_nothing(
    tmp_path, draft_vocab_size
):
    model = with_words(save_tiny_model(tmp_path / "model"), WORDS)
    draft = with_words(save_tiny_model(tmp_path / "draft", vocab_size=draft_vocab_size), WORDS)
    drafted, outputs = [], []

    def load(config):
        loaded = load_model(config)
        assert config.uses_adapters == (config.model == model)
        if config.model == draft:
            forward = loaded.forward
            loaded.forward = lambda spans: (forward(spans), drafted.append(spans))[0]
        return loaded

    for draft_model in None, draft:
        runner = PyTorchRunner(RunnerConfig(model=model, draft_model=draft_model), load)
        await runner.start()
        outputs.append(await ids(runner.generate(job(30))))
        await runner.stop()
    assert drafted and outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("words", "hybrid", "cause"),
    [
        (WORDS[::-1], None, "another vocabulary"),
        (WORDS[:400], None, "400 tokens against 512"),
        (None, None, "tokenizer in .* did not load"),
        (WORDS, "model", "the model cannot take a token back"),
        (WORDS, "draft", "MODEL cannot take a token back"),
    ],
)
async def test_a_draft_model_that_cannot_serve_is_refused_in_a_line(tmp_path, words, hybrid, cause):
    model = with_words(tmp_path / "model", WORDS)
    draft = with_words(tmp_path / "draft", words) if words else str(tmp_path)
    runner = PyTorchRunner(
        RunnerConfig(model=model, draft_model=draft),
        lambda config: ToyModel(has_state=config.model == str(tmp_path / str(hybrid))),
    )
    with pytest.raises(StartupError, match=cause) as caught:
        await runner.start()
    assert str(caught.value).startswith("TOKENLINE_DRAFT_MODEL") and "\n" not in str(caught.value)
