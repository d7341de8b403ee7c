# A schedule for row_sum.py: a block for each row, whose 128 threads each add every 128th element.
# The threads' partial sums are combined by an allreduce, which lowering derives from the bound reduce loop.
sums = sch.get_sblock("sums")
rows, columns = sch.get_loops(sums)
steps, threads = sch.split(columns, factors=[None, 128])
sch.reorder(threads, steps)
sch.bind(rows, "blockIdx.x")
sch.bind(threads, "threadIdx.x")
