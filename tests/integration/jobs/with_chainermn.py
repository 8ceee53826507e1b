import chainer
import chainermn
import numpy
from faults import commit_fault, say_trained

comm = chainermn.create_communicator("naive")
model = chainer.links.Linear(4, 1)
optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.SGD(), comm)
optimizer.setup(model)
for step in range(5):
    commit_fault(comm.rank, step)
    model.cleargrads()
    chainer.functions.sum(model(numpy.random.rand(4, 4).astype("float32")) ** 2).backward()
    optimizer.update()
say_trained("mpi", model.W.array.sum())
