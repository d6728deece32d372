from tests.support import environment

environment.prepare()
