"""Runs the distributed_test.py that PyTorch installs, on the CPU, with Gloo and then with Lockstep.

It fails unless each test that passes with Gloo passes with Lockstep, but for one. Arguments select
tests by a part of their names.
"""

import importlib
import multiprocessing
import os
import sys
import tempfile
import unittest
import unittest.mock

scratch = tempfile.TemporaryDirectory()
# The suite decides what to skip while it is imported, so as Gloo it skips what Gloo would.
os.environ.update(BACKEND="gloo", WORLD_SIZE="3", TEMP_DIR=scratch.name, CUDA_VISIBLE_DEVICES="")
os.environ.update(OMP_NUM_THREADS="1", DISTRIBUTED_TESTS_DEFAULT_TIMEOUT="120")
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
# It expects a back end's name in DDP's log, where PyTorch writes "custom" for any but its own.
CANNOT_PASS = {"test_ddp_logging_data_cpu"}


class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # A new interpreter for each rank would spend an hour on imports.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _test_accumulate_gradients_no_sync(self, *arguments, **options):
        # It picks a model for the CPU by the back end's name. The process group exists by now.
        with unittest.mock.patch.object(suite, "BACKEND", "gloo"):
            super()._test_accumulate_gradients_no_sync(*arguments, **options)


def passing(backend, names):
    suite.BACKEND = os.environ["BACKEND"] = backend
    passed = []
    for name in names:
        result = unittest.TestResult()
        unittest.TestSuite([Cases(name)]).run(result)
        for _, traceback in result.errors + result.failures:
            print(f"{name} fails with {backend}:\n{traceback}", flush=True)
        if result.wasSuccessful() and not result.skipped:
            passed.append(name)
    return passed


def main():
    for backends in (
        suite.PROFILING_SUPPORTED_BACKENDS,
        suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS,
    ):
        backends.append("lockstep")
    for backends in suite.DistTestCases.backend_feature.values():
        backends.add("lockstep")
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{part}*" for part in sys.argv[1:]] or None
    names = loader.getTestCaseNames(Cases)

    with_gloo = passing("gloo", names)
    with_lockstep = passing("lockstep", with_gloo)
    print(f"{len(names)} tests: {len(with_gloo)} pass with Gloo, {len(with_lockstep)} of them here")
    if missing := sorted(set(with_gloo) - set(with_lockstep) - CANNOT_PASS):
        sys.exit(f"only Gloo passes {', '.join(missing)}")
    if not with_gloo:
        sys.exit("no test ran")


if __name__ == "__main__":
    main()
