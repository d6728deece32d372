"""Importing PaddleNLP changes Paddle for the whole process, so `run` gives these tests one of their own."""

from tests.support.environment import require

require("paddlenlp")
