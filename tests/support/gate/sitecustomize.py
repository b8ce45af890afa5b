"""Python imports this at start-up in every process that a test starts under a `Gate` or `WindowsRules`."""

import file_rules
import worker_gate

worker_gate.install()
file_rules.install()
