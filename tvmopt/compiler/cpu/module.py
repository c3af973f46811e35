"""Links kernels and their C glue into one TVM runtime module."""

from collections.abc import Sequence

from ...runtime.files import scratch_folder
from ...schedules.cpu import Knobs
from ..front.kernel import Kernel
from ..targets import Target
from ..targets.toolchain import Toolchain, ffi_includes
from . import entries, forms
from .lowering import save, write_object


def build_module(kernels: Sequence[tuple[Kernel, Knobs]], target: Target, single: bool = False) -> bytes:
    """The shared library. It exports `<name>_jobs` for each kernel, and `<name>_group` for row kernels.

    With `single` it also exports each kernel's single-tensor entry, `<name>`.
    """
    toolchain = Toolchain.find(target)
    flags = ffi_includes() + forms.glue_flags(target)
    with scratch_folder() as folder:
        source, objects, glue = '#include "entries.h"\n', [], ["steps.c", "threads.c", "bind.c"]
        for kernel, knobs in kernels:
            name = kernel.spec.name
            objects.append(folder / kernel.spec.file_name(".o"))
            write_object(kernel, knobs, target, name, objects[-1])
            source += f"{forms.descriptor(kernel, name)}TVMOPT_JOBS_ENTRY({name})\n"
            source += f"TVMOPT_GROUP_ENTRY({name}, {name}_group)\n" if kernel.spec.mode == "rows" else ""
        if single:
            objects.append(folder / "single.o")
            save(entries.lower_entries([kernel for kernel, _ in kernels], target), objects[-1])
            source += '#include <math.h>\n#include "single.h"\n'
            source += "".join(entries.source(*pair) for pair in kernels)
            glue += ["single.c", "tensors.c", "cpu.c"]
        (folder / "entries.c").write_text(source)
        objects += [toolchain.cached_object(forms.GLUE / name, flags, folder) for name in glue]
        toolchain.shared_library([folder / "entries.c", *objects], flags, folder / "module.so")
        return (folder / "module.so").read_bytes()
