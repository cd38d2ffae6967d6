"""What a user's `mask_mod` and `score_mod` may do, and how they are named."""

import math

import pytest
import torch

from sparsecheck import Case, Domain, InputError, save_case
from sparsecheck.files.case_file import read_case
from sparsecheck.oracle import evaluate
from sparsecheck.recipes.build import build_case


def two_keys(keys, **mods):
    q, k, v = (torch.tensor(x).view(1, -1, 1, 1) for x in ([1.0], keys, [1.0, 2.0]))
    return Case.of("attention", q=q, k=k, v=v, scale=1, **mods)


@pytest.mark.parametrize(
    ("score_mod", "keys", "out"),
    [
        (lambda s, *_: s.relu().log(), [1.0, 3.0], 1.75),
        (lambda s, *_: s.relu().log(), [-1.0, 3.0], 2),
        (lambda s, *_: torch.where(s >= 0, s, -math.inf), [-1.0, 3.0], 2),
        (lambda s, *_: torch.where(s >= 0, s, -math.inf), [-1.0, -3.0], 0),
    ],
)
def test_a_score_mod_may_hide_a_key_by_its_logit(score_mod, keys, out):
    truth = evaluate(two_keys(keys, score_mod=score_mod))
    assert truth.values["out"].item() == pytest.approx(out)
    assert truth.sigmas["out"].item() < 1e-4


def test_a_score_mod_hides_keys_by_their_capped_logits():
    def below_two(s, *_):
        return torch.where(s < 2, 0 * s, -math.inf)

    for softcap, out in (None, 1), (2.0, 1.5):
        case = two_keys([1.0, 3.0], score_mod=below_two, softcap=softcap)
        assert evaluate(case).values["out"].item() == pytest.approx(out)


def test_a_score_that_is_undefined_is_an_error():
    with pytest.raises(InputError, match="score_mod of the logit -5 is nan"):
        evaluate(two_keys([-5.0, 3.0], score_mod=lambda s, *_: (s + 1).log()))


def test_a_file_keeps_a_function_by_its_name_and_runs_it_only_to_judge(tmp_path):
    source = tmp_path / "My_Mods.py"
    save_case(two_keys([1.0, 3.0], mask_mod=f"{source}:First"), tmp_path / "case.json")
    case = build_case(read_case(tmp_path / "case.json").recipe)
    with pytest.raises(InputError, match="mask_mod: path is "):
        evaluate(case)
    source.write_text("First = lambda b, h, q, k: k == 0")
    assert evaluate(case).values["out"].item() == 1


def test_a_function_without_a_name_cannot_be_saved_or_declared(tmp_path):
    unnamed = {"mask_mod": lambda b, h, q, k: k == 0}
    with pytest.raises(InputError, match="expected a function at the top level"):
        save_case(two_keys([1.0, 3.0], **unnamed), tmp_path / "case.json")
    with pytest.raises(InputError, match="expected a function at the top level"):
        Domain(op="attention", **unnamed)
