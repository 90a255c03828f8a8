"""What `/metrics` reports. The only label is a status code, so no caller can add a series."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
SIZES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="leanvlm", registry=registry)
        gauge = partial(Gauge, namespace="leanvlm", registry=registry)
        histogram = partial(Histogram, namespace="leanvlm", registry=registry, buckets=SECONDS)
        self.requests = counter("requests", "Chat requests that have ended. 499 means a hang-up.", ["status"])
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the answered prompts, before pruning.")
        self.completion_tokens = counter("completion_tokens", "Tokens of the finished answers.")
        self.accepted = gauge("requests_accepted", "Requests that hold a place in the queue.")
        self.waiting = gauge("requests_waiting", "Requests that wait for the model.")
        self.running = gauge("requests_running", "Requests that the model works on.")
        self.cache_bytes = gauge("cache_bytes", "The size of what the feature cache holds.")
        self.duration = histogram("request_duration_seconds", "From a request's arrival to its whole answer.")
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.batch_size = histogram("batch_size", "Running requests, after each step that leaves some.", buckets=SIZES)
