from runners.pytorch.load import load_model
from tests.support.stepping import assert_close, plain_logprobs, random_ids, run_side_by_side
from tokenline.contract import RunnerConfig

PATHS = {"compiled": "auto", "reference": "float32"}
# The longest goes past every window and LongRoPE's switch, and has a span of several pieces of
# attention and chunks of the delta rule. The second's window leaves its first page as it decodes.
SEQUENCES = [random_ids(175, seed=0), random_ids(72, seed=1), random_ids(9, seed=2)]
CHUNKS = [[20, 150], [33, 34], [1, 1, 4]]


def load_on(path, folder, **settings):
    settings = {"device": "cpu", "dtype": PATHS[path], **settings}
    model = load_model(RunnerConfig(model=str(folder), **settings))
    assert model.description.startswith(f"{path} model")
    return model


def assert_matches(model, reference):
    for ids, actual in zip(SEQUENCES, run_side_by_side(model, SEQUENCES, CHUNKS), strict=True):
        assert_close(actual, plain_logprobs(reference, ids))
