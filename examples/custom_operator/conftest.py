pytest_plugins = ["refs.testing.plugin"]
