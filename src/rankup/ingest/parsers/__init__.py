"""Each parser follows the clean lines of a job's logs, and keeps what one kind of line says.

rules       the catalogue's rules that lines match, and whether the job went on afterwards
exits       how the processes of a `rankup run` failed
tracebacks  Python's tracebacks, and `traces` NCCL's: what leads up to a match
backtraces  the library in which a process crashed
nccl        NCCL's set-up: processes, interfaces, links, versions
watchdog    the collectives that timed out
launchers   the launcher, the platform, the GPUs, the settings, and whom the launcher blamed
numerics    a loss or gradient norm that is not finite
endings     whether a log ends in the job's start-up, in its work, or after it
"""
