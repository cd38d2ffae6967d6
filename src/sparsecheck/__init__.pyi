# The public names. lazy_loader reads this file at run time, and needs the imports relative.
from .files.case_file import save_case as save_case
from .impls.adapter.adapters import adapter as adapter
from .impls.adapter.view import CaseView as CaseView
from .impls.tilelang import tilelang_nsa as tilelang_nsa
from .impls.torch import torch_nsa as torch_nsa
from .impls.triton import triton_nsa as triton_nsa
from .recipes.domain import Domain as Domain
from .run.assertion import assert_correct as assert_correct
from .spec.case import Case as Case
from .spec.conventions import Conventions as Conventions
from .spec.errors import InputError as InputError
from .spec.importing import import_file as import_file
from .watching.block import watch as watch
