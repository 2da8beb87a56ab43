"""Half of `import torch` serves tracing, exporting and quantizing. Here that half waits until it may be needed.

That is when a process asks for a part of it, or imports more of torch than `ENOUGH`. pytest gets torch as it is.

An optimizer imports torch's compiler only to switch it off, and `backward(gradient)` imports sympy only to compare two
shapes. Until then, they get `STAND_INS`.
"""

import operator
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import SimpleNamespace

LATER = ["_higher_order_ops", "_meta_registrations", "_native", "distributions", "export", "masked"]
LATER += ["quantization", "nn.intrinsic", "nn.qat", "nn.quantizable", "nn.quantized"]
if any(word.endswith("torchrun") for word in sys.orig_argv[:2]):  # which runs no model
    LATER += ["nested", "func"]
STAND_INS = {
    "torch._dynamo": {"disable": lambda function, *_, **__: function, "graph_break": lambda: None},
    "torch.fx.experimental.symbolic_shapes": {"expect_true": bool, "sym_eq": operator.eq},
}
ENOUGH = ["distributed.argparse_util", "distributed.elastic", "distributed.launcher", "distributed.run", "numa"]
ENOUGH += ["profiler", "utils.serialization"]
# What torch takes from `LATER` while it loads.
FUNCTIONS = {"cond": "_higher_order_ops", "while_loop": "_higher_order_ops"}
FUNCTIONS |= {"vmap": "func"} if "func" in LATER else {}
ANNOTATIONS = ["NestedCompileRegionOptions"]


def is_among(name, parts):
    return any(f"{name}.".startswith(f"torch.{part}.") for part in parts)


def made_by(action, name):
    return ModuleSpec(name, SimpleNamespace(create_module=lambda _: None, exec_module=action), is_package=True)


def forget(name):
    parent, _, child = name.rpartition(".")
    del sys.modules[name], vars(sys.modules[parent])[child]


class LeanTorch:
    def __init__(self):
        self.is_loading = False
        self.is_lean = False
        self.skipped = []

    def find_spec(self, name, path, target=None):
        if name == "torch" and "pytest" not in sys.modules and (spec := PathFinder.find_spec(name, path)):
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda torch: self.load_half(load, torch)
            return spec
        if self.is_loading and is_among(name, LATER):
            return made_by(self.skip, name)
        if self.is_lean and name in STAND_INS:
            return made_by(self.stand_in, name)
        if self.is_lean and name.startswith("torch.") and not is_among(name, ENOUGH):
            return made_by(self.load_after_the_rest, name)
        return None

    def skip(self, module):
        self.skipped.append(module.__name__)
        vars(module).update(dict.fromkeys([*FUNCTIONS, *ANNOTATIONS], object))

    def stand_in(self, module):
        def when_asked(name):
            if name.startswith("__"):
                raise AttributeError(name)
            self.load_the_rest()
            return getattr(import_module(module.__name__), name)

        vars(module).update(STAND_INS[module.__name__], __getattr__=when_asked)

    def load_half(self, load, torch):
        self.is_loading = True
        load(torch)
        if hasattr(torch._C, "_set_generator_metaclass"):  # the skipped half does this, and `torch.Generator` needs it
            torch._C._set_generator_metaclass(import_module("torch._opaque_base").OpaqueBaseMeta)
        self.is_loading, self.is_lean = False, True
        for name in reversed(self.skipped):
            forget(name)
        for name in FUNCTIONS:
            delattr(torch, name)
        usual = torch.__getattr__

        def when_asked(name):
            if name in FUNCTIONS:
                return getattr(import_module(f"torch.{FUNCTIONS[name]}"), name)
            return import_module(f"torch.{name}") if name in LATER else usual(name)

        torch.__getattr__ = when_asked

    def load_after_the_rest(self, module):
        del sys.modules[module.__name__]
        self.load_the_rest()
        import_module(module.__name__)

    def load_the_rest(self):
        """The skipped parts import each other in circles, which only works in torch's own order."""
        if self.is_lean:
            self.is_lean = False
            for name in STAND_INS.keys() & sys.modules.keys():
                forget(name)
            for name in self.skipped:
                import_module(name)


def install():
    sys.meta_path.insert(0, LeanTorch())
