"""A run for a test to disturb."""

from tests.workload.checker import check
from tests.workload.job import Job, full_speed, trains

JOB = Job(steps=200, eval_every=50, global_batch=8, micro_batch=3)
PACE = 0.5  # each step costs CPU time, so a run lasts by its pace and not by its length


class Run:
    """Nodes that train slowly until `finish`, so that there is time for faults."""

    def __init__(self, lab, names, *overrides, job=JOB, pace=PACE, **options):
        lab.serve()
        self.lab, self.job, self.overrides, self.options = lab, job, overrides, options
        self.pace, self.nodes = pace, {}
        self.machines = [lab.machine(name) for name in names]
        for rank, machine in enumerate(self.machines):
            self.start(machine, f"--node_rank={rank}")
        trains(self.machines[0], workers=len(names))

    def start(self, machine, *flags):
        options = self.options | {"flags": [*self.options.get("flags", []), *flags]}
        self.nodes[machine] = self.job.start(machine, *self.overrides, pace=self.pace, **options)
        return self.nodes[machine]

    def finish(self, *machines):
        full_speed(*self.nodes)
        for machine in machines:
            assert "Traceback" not in self.nodes[machine].wait()
        check(self.lab.mac.run_folder(), self.job)


def saved_step(machine):
    """0 while there is no checkpoint yet."""
    paths = machine.folder.glob("outputs/runs/*/checkpoints/step-*")
    return max((int(path.name.split("-")[1]) for path in paths), default=0)
