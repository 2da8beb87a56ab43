"""A task that prints, and fails when a file in its working folder tells it how."""

import os
import signal
import sys
from pathlib import Path

from torch.utils.data import Dataset

import rdzv
from tests.workload.ordinary import Regression, table


class Rows(Dataset):
    def __init__(self):
        self.rows = table(150, seed=1)
        self.builder = os.getpid()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if index == 7 and os.getpid() != self.builder:
            print("In a loader")
        return self.rows[index]


class Chatty(Regression):
    def __init__(self):
        print("Building \x1b[31mthe task\x1b[0m, hash", hash("a word"))
        rdzv.say("Said while building")
        self.has_spoken = False

    def build_data(self):
        return Rows(), None

    def loss(self, model, batch):
        if not self.has_spoken:
            self.has_spoken = True
            print("0%\r50%\r100%", file=sys.stderr)
            rdzv.say("Said in a step")
        if Path("kill").exists():
            print("Last words")
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(model, batch)
