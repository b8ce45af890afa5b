"""Python imports this at start-up in every process that has a simulated GPU. See ../profiles.py."""

from tests.support.simulated import computer

computer.install()
