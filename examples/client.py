"""Submits a module to the server in LOOMTUNE_SERVER, follows the search, and calls the winner on the CPU."""

import sys
from pathlib import Path

import numpy as np

from loomtune.service.client import Client, RefusalError, ServiceError, load

module = Path(__file__).parent / "modules" / "row_sum.py"

try:
    with Client() as client:
        for job in client.follow(client.submit(module, target="cpu", trials=8).id):
            print(job.status, job.tasks[0].trials, "trials")
        row_sum = load(client.best(module, target="cpu"))
except (RefusalError, ServiceError) as error:
    sys.exit(f"error: {error}")

x, sums = np.random.default_rng().random((256, 1024), np.float32), np.empty(256, np.float32)
row_sum(x, sums)
np.testing.assert_allclose(sums, x.sum(1), rtol=1e-4)
print(f"{row_sum} matches NumPy")
