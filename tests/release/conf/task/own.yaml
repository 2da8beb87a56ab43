_target_: tests.release.tasks.Own
width: 8
