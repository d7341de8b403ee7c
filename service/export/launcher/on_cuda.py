"""Launches a tuned kernel on the caller's stream."""

import ctypes
import threading
from collections.abc import Mapping
from ctypes import byref, c_void_p
from typing import Any

from loomtune.service.export.launcher.card import Card
from loomtune.service.export.launcher.checks import OUT_OF_RANGE, Case, Kernel, Spec
from loomtune.service.export.launcher.tensors import reader_of
from loomtune.tuner.runtime.cuda import check, driver


class CudaKernel(Kernel):
    """Returns without waiting, unless the function takes indices from its data: then it waits, to report bad ones."""

    target = "cuda"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._cards: dict[str, Card] = {}
        # Held while launching, because a call's arguments are edited in place and its kernels must not interleave with
        # those of another call that shares the stream's workspace.
        self._lock = threading.Lock()
        self._current = c_void_p()
        self._current_reference = byref(self._current)
        self._idle_fault_words: list[ctypes.c_int32] = []
        self._graph_fault_word: ctypes.c_int32 | None = None

    def __call__(self, *tensors: Any, sizes: Mapping[str, int] | None = None, stream: Any = None) -> None:
        """`stream` is a handle, or a stream of PyTorch or CuPy. The default is their current one."""
        read, current_stream = reader_of(*map(type, tensors))
        if stream is None:
            stream = current_stream(tensors)
        elif not isinstance(stream, int):
            stream = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
        pointers, layouts, _owners = read(tensors, stream)
        case = self._admit(pointers, layouts, sizes)
        is_foreign = False
        try:
            with self._lock:
                card = self._cards.get(case.device) or self._open(case.device)
                driver().cuCtxGetCurrent(self._current_reference)
                if self._current.value != card.context.value:
                    check(driver().cuCtxPushCurrent_v2(card.context))
                    is_foreign = True
                fault_word = self._launch(card, case, pointers, stream)
            if fault_word is not None:
                self._wait(stream, fault_word)
        finally:
            if is_foreign:
                driver().cuCtxPopCurrent_v2(byref(c_void_p()))

    def check(self) -> None:
        """Raises IndexError if a graph's replay has met an index out of range. Synchronize with the replay first."""
        if self._graph_fault_word is not None and self._graph_fault_word.value:
            self._graph_fault_word.value = 0
            raise IndexError(f"in a graph's replay, {OUT_OF_RANGE}")

    def _open(self, device: str) -> Card:
        self._cards[device] = Card(self.spec, int(device.partition(":")[2]))
        return self._cards[device]

    def _launch(self, card: Card, case: Case, pointers: list[int], stream: int) -> ctypes.c_int32 | None:
        """Gives the fault word to wait for, if there is one."""
        awaited = None
        if case.plan["workspace"]:
            workspace, is_captured = card.workspace(case, c_void_p(stream))
            addresses = case.addresses(workspace)
            if (fault := case.plan["fault"]) is not None:
                if not is_captured:
                    word = awaited = self._idle_fault_words.pop() if self._idle_fault_words else card.new_fault_word()
                elif self._graph_fault_word is None:
                    word = self._graph_fault_word = card.new_fault_word()
                else:
                    word = self._graph_fault_word
                addresses[fault] = ctypes.addressof(word)
            pointers = [*pointers, *addresses]
        if case.call is None:
            case.call = card.program(case.variant).bind(pointers, case.sizes)
        elif pointers != case.bound:
            # Should it fail half way, the call is bound to neither.
            case.bound = []
            case.call.rebind(pointers)
        case.bound = pointers
        case.call(stream)
        return awaited

    def _wait(self, stream: int, word: ctypes.c_int32) -> None:
        check(driver().cuStreamSynchronize(c_void_p(stream)))
        has_faulted, word.value = word.value, 0
        self._idle_fault_words.append(word)
        if has_faulted:
            raise IndexError(OUT_OF_RANGE)
        self.check()
