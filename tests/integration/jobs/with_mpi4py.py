from faults import commit_fault, say_trained
from mpi4py import MPI

comm, total = MPI.COMM_WORLD, 0
for step in range(5):
    commit_fault(comm.rank, step)
    total += comm.allreduce(comm.rank)
say_trained("mpi", total)
