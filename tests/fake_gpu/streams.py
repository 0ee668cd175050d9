"""Streams, events and graphs that run work as late as CUDA may, to expose a missing dependency.

The default stream runs its work at once, because NumPy's operations stand for its kernels. Any
other runs only what something waits for, and other streams' work before its own.
"""

import itertools
from collections import deque

STREAM_POINTERS = itertools.count(3)  # 0 to 2 are CUDA's default streams.


class WorkQueue:
    """Functions to call and events to wait for, in order."""

    def __init__(self, capture=None):
        self.capture = capture
        self.items, self.completed_count = deque(), 0
        self.version = 0  # The last `FakeCupy.version` that this queue is ordered after.

    def run_until(self, stop):
        pending = itertools.islice(self.items, max(0, stop - self.completed_count))
        for event in reversed([item for item in pending if isinstance(item, Event)]):
            event.queue.run_until(event.position)
        while self.completed_count < stop:
            item = self.items.popleft()
            self.completed_count += 1
            if isinstance(item, Event):
                continue
            if self.capture:
                self.capture.work.append(item)
            else:
                item()

    def run_all(self):
        self.run_until(self.completed_count + len(self.items))


class Event:
    def __init__(self, queue):
        self.queue, self.version = queue, queue.version
        self.position = queue.completed_count + len(queue.items)

    @property
    def done(self):
        assert not self.queue.capture, "a captured event cannot be queried"
        self.queue.run_until(self.position)
        return True


class Graph:
    def __init__(self, cupy):
        self.cupy, self.work, self.streams = cupy, [], []

    def launch(self, stream=None):
        self.cupy.replay_count += 1
        for work in self.work:
            (stream or self.cupy.get_current_stream()).enqueue_kernel(work)


class Stream:
    cupy = None  # Each `FakeCupy` has a subclass that sets it.

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(STREAM_POINTERS)
        self.queues = [WorkQueue()]  # During a capture, a second one records the work.
        self.cupy.streams[self.ptr] = self

    @property
    def queue(self):
        return self.queues[-1]

    def __enter__(self):
        self.cupy.stream_stack.append(self)
        return self

    def __exit__(self, *exception):
        self.cupy.stream_stack.pop()

    def enqueue(self, item):
        self.queue.items.append(item)
        if self.ptr == 0:
            self.queue.run_all()

    def enqueue_kernel(self, work):
        is_ordered = self.queue.capture or self.queue.version == self.cupy.version
        assert is_ordered, "a kernel is not ordered after the default stream's allocations"
        self.enqueue(work)

    @property
    def done(self):
        return self.record().done

    def synchronize(self):
        assert self.done

    def record(self):
        return Event(self.queue)

    def wait_event(self, event):
        if event.queue.capture and not self.queue.capture:
            self.join_capture(event.queue.capture)
        assert event.queue.capture is self.queue.capture, "a capture waits for an outside event"
        self.queue.version = max(self.queue.version, event.version)
        self.enqueue(event)

    def join_capture(self, graph):
        self.queues.append(WorkQueue(graph))
        graph.streams.append(self)

    def begin_capture(self):
        if self.ptr == 0:
            raise RuntimeError("the default stream cannot be captured")
        self.join_capture(Graph(self.cupy))

    def end_capture(self):
        graph = self.queue.capture
        self.queue.run_all()
        queues = [stream.queues.pop() for stream in graph.streams]
        assert not any(queue.items for queue in queues), "a forked stream was not joined"
        return graph
