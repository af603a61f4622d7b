"""For kernels that have the user's maths inside their main loop as well as after it."""

from __future__ import annotations

from dataclasses import dataclass, fields

from tilemm.kernels.epilogue.generator import Epilogue


@dataclass(frozen=True)
class Nested(Epilogue):
    """The epilogue, after a second struct of the same form: `inner::Epilogue`."""

    inner: Epilogue | None = None

    @staticmethod
    def of(outer: Epilogue, inner: Epilogue) -> Nested:
        return Nested(**{field.name: getattr(outer, field.name) for field in fields(outer)}, inner=inner)

    def cuda(self) -> str:
        assert self.inner
        return f"namespace inner {{\n{self.inner.cuda()}}}  // namespace inner\n\n{super().cuda()}"
