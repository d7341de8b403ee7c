"""What a kernel keeps on one card: its code, and a workspace for each stream and each graph that uses it."""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from loomtune.service.export.launcher.checks import NO_WORKSPACE, Case, Spec, Workspace
from loomtune.tuner.runtime.cuda import CudaError, CudaProgram, check, driver

_CAPTURE_RELAXED, _STREAM_NON_BLOCKING = 2, 1
_NO_DESTRUCTOR_SYNC, _MOVE_REFERENCE = 1, 1
_PORTABLE_AND_MAPPED = 3
# More than PyTorch has in its pools for two priorities, which hand their streams out in turn.
_MOST_STREAMS = 80
_SEMAPHORE_BYTES = 64


@contextlib.contextmanager
def _beside_capture() -> Iterator[None]:
    """Allows this thread the calls that would otherwise end any graph capture under way."""
    mode = c_int(_CAPTURE_RELAXED)
    check(driver().cuThreadExchangeStreamCaptureMode(byref(mode)))
    try:
        yield
    finally:
        driver().cuThreadExchangeStreamCaptureMode(byref(mode))


class _Lease:
    """Tells when a graph, its copies and all their launches are gone.

    The driver says so from a thread of its own, perhaps while Python is exiting. So it posts a semaphore in C's heap.
    """

    def __init__(self, graph: c_void_p) -> None:
        self._libc = libc = ctypes.CDLL(None)
        libc.malloc.restype = c_void_p
        self._semaphore, handle = c_void_p(libc.malloc(c_size_t(_SEMAPHORE_BYTES))), c_void_p()
        libc.sem_init(self._semaphore, 0, 0)
        check(driver().cuUserObjectCreate(byref(handle), self._semaphore, libc.sem_post, 1, _NO_DESTRUCTOR_SYNC))
        check(driver().cuGraphRetainUserObject(graph, handle, 1, _MOVE_REFERENCE))

    def has_ended(self) -> bool:
        """True only once."""
        if has_ended := not self._libc.sem_trywait(self._semaphore):
            self._libc.free(self._semaphore)
        return has_ended


class Card:
    """Its methods need the card's context to be current, and one thread at a time."""

    def __init__(self, spec: Spec, ordinal: int) -> None:
        cuda, device, context = driver(), c_int(), c_void_p()
        check(cuda.cuInit(0))
        check(cuda.cuDeviceGet(byref(device), ordinal))
        # The primary context is the one that PyTorch, CuPy and the CUDA runtime use.
        check(cuda.cuDevicePrimaryCtxRetain(byref(context), device))
        self.context = context
        self._spec = spec
        self._programs: dict[int, CudaProgram] = {}
        self._of_streams: dict[int, Workspace] = {}
        # By capture and stream. Graphs that were captured on one stream may be replayed on two.
        self._of_captures: dict[tuple[int, int | None], Workspace] = {}
        self._leases: dict[Workspace, _Lease] = {}
        self._spare: list[Workspace] = []
        self._status, self._id, self._graph = c_int(), c_uint64(), c_void_p()
        self._capture_info = (byref(self._status), byref(self._id), byref(self._graph), None, None, None)

    def program(self, position: int) -> CudaProgram:
        """Never unloaded, since graphs may outlive whatever captured them."""
        if position not in self._programs:
            variant = self._spec["variants"][position]
            try:
                with _beside_capture():
                    self._programs[position] = CudaProgram(variant["plan"], variant["binary"])
            except CudaError as error:
                needs = f"it needs a card of the same generation as {self._spec['device']}, and a driver for CUDA 13"
                raise CudaError(f"the kernel did not load ({error}): {needs}") from None
        return self._programs[position]

    def workspace(self, case: Case, stream: c_void_p) -> tuple[Workspace, bool]:
        """One that nothing else can be using when the launch runs, and whether the stream is being captured."""
        cuda = driver()
        check(cuda.cuStreamGetCaptureInfo_v3(stream, *self._capture_info))
        if self._status.value:
            key = (self._id.value, stream.value)
            if not case.fits(found := self._of_captures.get(key, NO_WORKSPACE)):
                found = self._of_captures[key] = self._for_graph(case, found)
            return found, True
        # A handle is not enough: a destroyed stream's is reused while its work runs, and per-thread streams share one.
        check(cuda.cuStreamGetId(stream, self._capture_info[1]))
        if not case.fits(found := self._of_streams.get(self._id.value, NO_WORKSPACE)):
            found = self._for_stream(case, self._id.value)
        return found, False

    def new_fault_word(self) -> ctypes.c_int32:
        """In host memory that the card can write, so that reading it needs no copy."""
        address = c_void_p()
        with _beside_capture():
            check(driver().cuMemHostAlloc(byref(address), c_size_t(4), _PORTABLE_AND_MAPPED))
        word = ctypes.c_int32.from_address(address.value or 0)
        word.value = 0
        return word

    def _for_stream(self, case: Case, stream_id: int) -> Workspace:
        old = self._of_streams.pop(stream_id, NO_WORKSPACE)
        self._collect()
        unwanted, self._spare = [old, *self._spare], []
        if len(self._of_streams) >= _MOST_STREAMS:
            unwanted.append(self._of_streams.pop(next(iter(self._of_streams))))
        with _beside_capture():
            for workspace in unwanted:
                if workspace.address:
                    # It waits for the launches that still use the memory.
                    check(driver().cuMemFree_v2(c_uint64(workspace.address)))
        self._of_streams[stream_id] = self._allocate(*case.outgrow(old))
        return self._of_streams[stream_id]

    def _for_graph(self, case: Case, old: Workspace) -> Workspace:
        """Freeing would wait for the card, which a capture may not do. So it reuses what dead graphs have left."""
        self._collect()
        if not (fitting := list(filter(case.fits, self._spare))):
            self._spare += (fitting := [self._allocate(*case.outgrow(old))])
        workspace = min(fitting, key=lambda each: each.scratch_bytes)
        with _beside_capture():
            self._leases[workspace] = _Lease(self._graph)
        self._spare.remove(workspace)
        return workspace

    def _collect(self) -> None:
        self._spare += [workspace for workspace, lease in self._leases.items() if lease.has_ended()]
        for workspace in self._spare:
            self._leases.pop(workspace, None)
        self._of_captures = {key: each for key, each in self._of_captures.items() if each in self._leases}

    def _allocate(self, zeroed_bytes: int, scratch_bytes: int) -> Workspace:
        """Zeroed at once and on a stream of its own, so that a graph is left with nothing but the kernels."""
        cuda, address, stream = driver(), c_uint64(), c_void_p()
        with _beside_capture():
            check(cuda.cuMemAlloc_v2(byref(address), c_size_t(zeroed_bytes + scratch_bytes)))
            if zeroed_bytes:
                check(cuda.cuStreamCreate(byref(stream), _STREAM_NON_BLOCKING))
                check(cuda.cuMemsetD8Async(address, 0, c_size_t(zeroed_bytes), stream))
                check(cuda.cuStreamSynchronize(stream))
                check(cuda.cuStreamDestroy_v2(stream))
        return Workspace(address.value, zeroed_bytes, scratch_bytes)
