from pods.conftest import client, module_namespace, pytest_runtest_makereport

__all__ = ["client", "module_namespace", "pytest_runtest_makereport"]
