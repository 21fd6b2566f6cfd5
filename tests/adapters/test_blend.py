import pytest

from adapters.blend import blend
from adapters.folder import read_folder
from tests.support.lora import BIASED, QV, Case, assert_equal_together, load_served, save_base
from tests.support.models import load_reference, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("weights", [[0.7, 0.3], [1.5, -0.5, 0.0, 2.0], [0.4]])
def test_a_blend_gives_the_logits_of_pefts_cat_combination(tmp_path, weights):
    base = save_base(tmp_path / "base", "llama", **BIASED)
    kinds = [
        {"target_modules": QV},
        {"r": 3, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]},
        {"target_modules": ["o_proj"], "alpha_pattern": {"0.self_attn.o_proj": 2}},
        {"r": 16, "rank_pattern": {"v_proj": 2}, "target_modules": QV},
    ]
    names = [f"part{seed}" for seed in range(len(weights))]
    for seed, name in enumerate(names):
        save_adapter(base, tmp_path / name, seed=seed, **kinds[seed])
    reference, model = load_reference(base, tmp_path / names[0]), load_served(base)
    parts = {name: read_folder(tmp_path / name) for name in names}
    blended = blend(parts, dict(zip(names, weights, strict=True))).adapter
    cases = [Case.of("a part", parts[names[0]].adapter.digest, reference)]
    cases.append(Case.of("the base", None, load_reference(base)))
    for name in names:
        reference.load_adapter(tmp_path / name, name)
    reference.add_weighted_adapter(names, weights, "blend", combination_type="cat")
    reference.set_adapter("blend")
    cases.append(Case.of("the blend", blended.digest, reference))
    model.load_adapter(blended)
    model.load_adapter(parts[names[0]].adapter)
    assert_equal_together(model, cases)
