"""Copies of what one call was given and gave."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsecheck.files.case_file import Origin
from sparsecheck.spec.arrays import copy_integers
from sparsecheck.spec.axes import PARAMETERS, axes_of, read_shapes
from sparsecheck.spec.case import Case
from sparsecheck.spec.conventions import Conventions
from sparsecheck.spec.operators import OPERATORS
from sparsecheck.spec.span import last_keys
from sparsecheck.spec.tensors import OUTPUTS
from sparsecheck.watching.autocast import as_computed
from sparsecheck.watching.call import Call, Reading
from sparsecheck.watching.cutting import cut_arguments, cut_tensor
from sparsecheck.watching.dialects import Arguments
from sparsecheck.watching.parts import Part, part_of
from sparsecheck.watching.reading import Reader
from sparsecheck.watching.tap import Entrance, Tap

# These count query-key pairs, and hold under a cap. A GPU's oracle is quick enough for any part.
_PART_PAIRS = 2**19  # but a part has at least one sequence in one KV head
_SAMPLED_PAIRS = {"cpu": 2**22}
_RESULT_AXES = {"out": ["B", "Tq", "Hq", "Dv"], "lse": ["B", "Tq", "Hq"]}


class Capture:
    """It is made before the call, since a kernel may write to its inputs."""

    def __init__(
        self,
        reader: Reader,
        named: Arguments,
        conventions: Conventions,
        origin: Origin,
        turn: int | None,
    ) -> None:
        """`turn` chooses a part of a large call. With None, all of it is taken."""
        self._reader, self._op, self._conventions = reader, reader.op, conventions
        knobs = {name: named[name] for name in reader.knobs if named.get(name) is not None}
        self._copied: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        self._results: dict[str, Any] = {}
        self._left_out: list[str] = []  # why some gradients are not judged
        raw = reader.arguments(named)
        self.inputs = {name: x for name, x in raw.items() if isinstance(x, Tensor)}
        self._learnt = {name for name, x in self.inputs.items() if x.requires_grad}
        self._reading = Reading(self._op, conventions, knobs, "bias" in self._learnt)
        given = raw | {n: reader.arranged(n, x.detach()) for n, x in self.inputs.items()}
        self.device = next(iter(self.inputs.values())).device
        self._most_pairs = None if turn is None else _SAMPLED_PAIRS.get(self.device.type)
        self.is_small = False  # numpy judges it in about a second
        self._axes, self._part = axes_of(self._op, given) | _RESULT_AXES, Part()
        self._broadcasts_bias = "bias" in given and (
            given["bias"].shape != (*given["q"].shape[:3], given["k"].shape[1])
        )
        self._case: Case | None = None
        self._appended: Callable[[], Arguments] = dict
        if "cache_seqlens" in given:  # a case takes only the live keys of what may be a huge pool
            self._case = self._reading.case_of(given)
            self._appended, given = _new_keys_in(self._case, given), {}
        elif turn is not None and OPERATORS[self._op].attends:
            self._part = self._part_of(given, turn)
            self.is_small = self._part.pairs <= _SAMPLED_PAIRS["cpu"]
            given = cut_arguments(self._op, given, self._part.cut) if self._part.cut else given
        self._given = {
            name: self._copy(x, may_broadcast=name == "bias") for name, x in given.items()
        }
        self.origin = replace(origin, part=self._part.words)

    def entrance(self, learns: bool) -> Entrance | None:
        """It lets go of the call's own tensors. None if they can get no gradient to judge."""
        inputs, self.inputs = self.inputs, {}
        has_gradients = OPERATORS[self._op].has_gradients and self._case is None
        learnt = {name: x for name, x in inputs.items() if name in self._learnt}
        return Entrance(learnt) if learns and has_gradients and learnt else None

    def take(self, results: dict[str, Any]) -> None:
        self._results = {name: self.keep(name, x) for name, x in results.items() if name in OUTPUTS}
        self._results |= {name: self._copy(x) for name, x in self._appended().items()}

    def keep(self, name: str, value: Any) -> Any:
        """A copy of the part that is judged, of a result or of the gradient at that name."""
        if not isinstance(value, Tensor):
            return self._copy(value)
        value = self._reader.arranged(name, value.detach())
        if self._part.cut and name in self._axes:
            value = cut_tensor(value, self._axes[name], self._part.cut)
        return self._copy(value)

    def release(self) -> None:
        """A graph that outlives its call's verdict must not keep the copies."""
        self._given, self._results, self._case, self._appended = {}, {}, None, dict

    def wait(self) -> None:
        """For the copies, and so for the model's own work before them."""
        for event in self._copied.values():
            event.synchronize()

    def call(self, tap: Tap | None) -> Call:
        usual = next(as_computed(self._given, self._results.get("out")))
        flows, ways = self._gradients(tap, usual) if tap else ({}, [{}])
        return Call(
            *(self._reading, self._given, self._case, self._results, flows, ways),
            part=self._part,
            most_pairs=self._most_pairs,
            left_out=self._left_out,
        )

    def _part_of(self, given: Arguments, turn: int) -> Part:
        # Under autocast the dtypes may differ, and a mask may lack axes.
        sized = {n: x for n, x in given.items() if n not in ("bias", "k", "v")}
        sized |= {n: given[n].to("meta", given["q"].dtype) for n in given.keys() & {"k", "v"}}
        return part_of(read_shapes(self._op, sized), given, _PART_PAIRS, turn)

    def _copy(self, value: Any, *, may_broadcast: bool = False) -> Any:
        if isinstance(value, tuple | list):
            return [self._copy(each) for each in value]
        if not isinstance(value, Tensor):
            return value
        if may_broadcast and "bias" not in self._learnt:
            value = value[tuple(slice(None if stride else 1) for stride in value.stride())]
        copy = value.detach().clone()
        if copy.is_cuda:
            stream = torch.cuda.current_stream(copy.device)
            self._copied[stream] = stream.record_event()
        return copy

    def _gradients(self, tap: Tap, given: Arguments) -> tuple[Arguments, list[Arguments]]:
        """What flowed in, and each way to read what came out. Neither, if not to be judged."""
        flows = {}
        for name, arrived in tap.arrived.items():
            if name not in tap.sent:
                flows[f"grad_{name}"] = arrived
            elif not torch.equal(arrived, _sum(tap.sent[name])):
                flows[f"grad_{name} from within"] = arrived
        if reason := self._unjudgeable(tap, flows, given):
            self._left_out.append(f"the gradients, since {reason}")
            return {}, [{}]
        if "grad_lse" in flows and self._conventions.lse_base == "2":
            flows["grad_lse"] = flows["grad_lse"] / math.log(2)
        choices = [list(self._shares(tap, names, given)) for names in tap.inputs]
        ways = itertools.product(*filter(None, choices))
        merged = [{name: x for share in way for name, x in share.items()} for way in ways]
        return (flows, merged) if merged[0] else ({}, [{}])

    def _unjudgeable(self, tap: Tap, flows: Arguments, given: Arguments) -> str:
        if "grad_out" not in flows:
            return "none reached out as it was returned"
        if flows.keys() - PARAMETERS[self._op].tensors.keys():
            return "another result has one too"
        if not all(flow.isfinite().all() for flow in flows.values()):
            return "dO is not finite, as when a scaled loss overflows"
        sent = (share for shares in tap.sent.values() for share in shares)
        if given["q"].dtype is torch.float16 and not all(x.isfinite().all() for x in sent):
            values = given["v" if "v" in given else "k"]
            sizes = (x.float().norm(dim=-1).max() for x in (flows["grad_out"], values))
            if 2 * math.prod(sizes) > torch.finfo(torch.float16).max:
                return "dO × v overflows float16, as under a scaled loss"
        return ""

    def _shares(self, tap: Tap, names: list[str], given: Arguments) -> Iterator[Arguments]:
        """Where one tensor is several inputs, any way of dealing out its gradients will do."""
        results = OPERATORS[self._op].results
        of = {OUTPUTS[result].gradient_of: result for result in results}
        sent = tap.sent.get(names[0], [])
        if not set(names) <= of.keys():
            self._left_out.append(f"the gradient of {names[0]}, which the oracle lacks")
        elif names == ["bias"] and self._broadcasts_bias:
            self._left_out.append("the gradient of a bias that is broadcast")
        elif len(names) == 1 and sent:
            yield {of[names[0]]: _sum(sent)}
        elif len(sent) == len(names):
            for order in itertools.permutations(sent):
                yield {of[name]: share for name, share in zip(names, order, strict=True)}
        elif sent:
            self._left_out.append(f"the gradients of {' and '.join(names)}, which are one tensor")
        elif tap.is_whole and tap.is_closed:
            yield {of[name]: torch.zeros_like(given[name]) for name in names}
        else:
            self._left_out.append(f"the gradient of {names[0]}, which the call did not give")


def _new_keys_in(case: Case, given: Arguments) -> Callable[[], Arguments]:
    """What it returns reads the places of a cache that the call is to fill."""
    problem, cache = case.attention, case.layout.cache
    if cache is None or not problem.appends:
        return dict
    table = copy_integers("block_table", given["block_table"]) if cache.table else None
    is_new = last_keys(problem.q_lens, problem.k_lens)
    at = tuple(index[is_new] for index in cache.places(problem.k_lens, table))
    return lambda: {f"{name}_appended": given[name][at] for name in "kv"}


def _sum(parts: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, parts)
