"""Made the committed sample in totals/: python -m tests.format.make_totals DESTINATION

It has the optional keys that v1/ lacks, and like that one it is never made again.
"""

import math
import sys
import tempfile
import warnings

import torch

import tracestore as ts

#: For each job, its metadata and each trace's observation and log weight.
JOBS = [
    ({"round": 1}, [(math.nan, 0.0), (1.0, math.log(2))]),
    ({"round": 2, "site": "é"}, [(-math.inf, math.log(3)), (2.0, -math.inf)]),
]


def main(destination):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as raw:
        for metadata, traces in JOBS:
            with ts.TraceWriter(raw, metadata=metadata) as writer:
                for y, weight in traces:
                    writer.add(
                        ts.Trace([ts.Variable("y", torch.tensor(y), kind="observed")], weight)
                    )
        ts.sort_dataset(raw, destination, num_files=2)


if __name__ == "__main__":
    main(sys.argv[1])
