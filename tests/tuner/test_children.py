import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from loomtune.tuner.children import Child, ChildDiedError, ChildTimeoutError


def test_a_child_lives_through_exceptions_and_is_replaced_after_death():
    with closing(Child()) as child:
        first = child.call(os.getpid)
        with pytest.raises(ValueError, match="invalid literal"):
            child.call(int, "one")
        assert child.call(os.getpid) == first != os.getpid()
        with pytest.raises(ChildDiedError, match="exit status 3"):
            child.call(os._exit, 3)
        with pytest.raises(ChildTimeoutError):
            child.call(time.sleep, 60, timeout=0.05)
        assert child.call(os.getpid) != first


def test_retiring_a_child_ends_its_call():
    with closing(Child()) as child, ThreadPoolExecutor() as threads:
        sleeping = threads.submit(child.call, time.sleep, 60)
        child.retire()
        assert isinstance(sleeping.exception(), ChildDiedError)
