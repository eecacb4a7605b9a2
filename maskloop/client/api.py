"""The calls of `Runtime`, over HTTP."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar, Unpack

import anyio
import anyio.lowlevel

from maskloop import limits
from maskloop.actors.messages import Answer
from maskloop.client.address import Address
from maskloop.client.calls import STATS, Method, PreparedCall, prepare
from maskloop.client.connections import Connections
from maskloop.client.endpoint import Endpoint, Message
from maskloop.client.replies import OtherModelError
from maskloop.client.session import Session
from maskloop.errors import DeadlineError, IncompleteError, MaskloopError, UnavailableError, request_fault
from maskloop.runtime.api import AsyncCalls, Stream, begun
from maskloop.runtime.bulk import BulkItem, BulkRunner, KeyedOutcome, PromptSource, characters, each_pair
from maskloop.runtime.intake.messages import snapshot
from maskloop.runtime.intake.options import Options, validate
from maskloop.runtime.jobs.calls import Jobs
from maskloop.runtime.jobs.extract import ExtractOptions
from maskloop.runtime.jobs.protocol import Measure
from maskloop.runtime.threads import run_apart
from maskloop.types import Prompt, Result, Stats, with_partial
from maskloop.wire import Json
from maskloop.wire.answers import ServedModel, read_chunk, read_replica, read_result

T = TypeVar("T")
K = TypeVar("K")


class Client(AsyncCalls):
    """A daemon or a router, for any number of tasks on one event loop. Get one from `Client.open`."""

    def __init__(
        self,
        endpoint: Endpoint,
        session: Session,
        preparing: anyio.Lock,
        *,
        is_patient: bool,
        only: ServedModel | None = None,
    ) -> None:
        self._endpoint = endpoint
        self._session = session
        self._preparing = preparing
        self._is_patient = is_patient
        self._only = only

    @classmethod
    @asynccontextmanager
    async def open(cls, url: str, model: str | None = None, api_key: str | None = None) -> AsyncIterator[Self]:
        """See `connect`. Leaving the block ends open requests with `UnavailableError`."""
        address = Address.read(url, model, api_key)
        async with (
            aclosing(Connections(address.url)) as connections,
            aclosing(cls.over(connections, address)) as client,
        ):
            yield client

    @classmethod
    def over(cls, connections: Connections, address: Address) -> Self:
        """A client whose sockets belong to the caller, who may share them with other clients."""
        return cls(Endpoint(address, connections), Session(connections.most), anyio.Lock(), is_patient=False)

    def patient(self) -> Self:
        """A view for bulk work. Its calls wait for room on a full server, and longer for a lost one."""
        return type(self)(self._endpoint, self._session, self._preparing, is_patient=True, only=self._only)

    def keeping_to(self, model: ServedModel) -> Self:
        """A view whose calls, other than streams, raise `OtherModelError` rather than use another model's answer."""
        return type(self)(self._endpoint, self._session, self._preparing, is_patient=self._is_patient, only=model)

    @property
    def is_lost(self) -> bool:
        """Whether a patient call has given up, and no other has been answered since it was first dropped."""
        return self._endpoint.outage is not None

    @property
    def drops(self) -> int:
        """How many attempts have been lost so far, over all calls."""
        return self._endpoint.drops

    async def aclose(self) -> None:
        await self._session.aclose()

    async def generate(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> Result[Any]:
        """See `Runtime.generate`."""
        options = validate(options)
        with self._request(options):
            call = await self._prepare("generate", snapshot(prompt), output, options)
            result, _ = await self._ask(call.message, lambda reply: read_result(reply["result"]))
            return await call.with_value(result)

    def stream(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]
    ) -> AbstractAsyncContextManager[Stream[Any]]:
        """See `Runtime.stream`. Once the block is entered, a lost replica ends the stream with `UnavailableError`."""
        return self._stream(prompt, output, validate(options))

    def generate_many(
        self, prompts: PromptSource[K], *, output: object = None, **options: Unpack[Options]
    ) -> AsyncGenerator[KeyedOutcome[K]]:
        """See `Runtime.generate_many`. If the server is lost for good, it raises rather than fail each prompt left."""
        return self.bulk_runner().run(self.patient()._items(prompts, output, validate(options)))

    async def extract(self, text: str, *, output: object, **options: Unpack[ExtractOptions]) -> Result[Any]:
        """See `Runtime.extract`."""
        return await Jobs.extract(self.patient(), text, output=output, **options)

    async def count_tokens(self, prompt: Prompt, *, output: object = None, **options: Unpack[Options]) -> int:
        """See `Runtime.count_tokens`."""
        options = validate(options).copy()
        options.pop("timeout", None)  # The timeout is for an answer, and a runtime counts without regard to it.
        return (await self._measure(prompt, output, options)).tokens

    async def stats(self) -> Stats:
        """See `Runtime.stats`. Behind a router, they are those of whichever replica it chooses."""
        with self._request({}):
            return (await self._ask(STATS, lambda reply: Stats(**reply["stats"])))[0]

    async def model(self) -> ServedModel:
        """The model of whichever replica answers."""
        with self._request({}):
            return (await self._ask(STATS, lambda _: None))[1]

    def bulk_runner(self) -> BulkRunner[Any]:
        """A runner that holds enough items to fill the replicas that have answered so far."""
        return BulkRunner(self._session, self._session.read_ahead)

    async def _measure(self, prompt: Prompt, output: object, options: Options) -> Measure:
        with self._request(options):
            call = await self._prepare("measure", snapshot(prompt), output, options)
            return (await self._ask(call.message, lambda reply: Measure(*reply["measure"])))[0]

    @contextmanager
    def _request(self, options: Options) -> Iterator[None]:
        """The client keeps the time. A router would repeat a request that the server ended for its timeout."""
        try:
            with self._session.request(options.get("timeout")):
                yield
        except MaskloopError:
            raise
        except Exception as error:
            raise request_fault(error) from error

    async def _prepare(self, method: Method, prompt: Prompt, output: object, options: Options) -> PreparedCall:
        async with self._preparing:
            return await run_apart(partial(prepare, method, prompt, output, options))

    async def _ask(self, message: Message, read: Callable[[Json], T]) -> tuple[T, ServedModel]:
        def with_model(reply: Json) -> tuple[T, ServedModel]:
            self._session.heard_from(replica := read_replica(reply["replica"]))
            return read(reply), replica.model

        value, model = await self._endpoint.ask(message, with_model, patient=self._is_patient)
        if (only := self._only) and (model.fingerprint, model.quantize) != (only.fingerprint, only.quantize):
            raise OtherModelError(
                f"a replica has another model, {_described(model)}, than the one that answered first, "
                f"{_described(only)}, so its answer is not used; give every replica the same model"
            )
        return value, model

    async def _items(
        self, prompts: PromptSource[K], output: object, options: Options
    ) -> AsyncGenerator[BulkItem[KeyedOutcome[K]]]:
        async def outcome(key: K, prompt: Prompt) -> KeyedOutcome[K]:
            try:
                return key, await self.generate(prompt, output=output, **options)
            except MaskloopError as error:
                return key, error

        # A wrong URL, key or model is one error, before any prompt is read. The reply also gives the replica's seats.
        with suppress(DeadlineError), self._request(options):
            await self._ask(STATS, lambda _: None)
        async for key, prompt in each_pair(prompts):
            await anyio.lowlevel.checkpoint_if_cancelled()
            if self._endpoint.outage:
                raise UnavailableError(f"some prompts were not sent: {self._endpoint.outage}")
            work = partial(outcome, key, snapshot(prompt))
            yield BulkItem(work, nbytes=characters(prompt), needs_seat="timeout" in options)

    @asynccontextmanager
    async def _stream(self, prompt: Prompt, output: object, options: Options) -> AsyncIterator[Stream[Any]]:
        """A task of its own reads the reply, so the block may be entered in one task and left in another."""
        answer, leaving, prompt = Answer(), anyio.CancelScope(), snapshot(prompt)

        async def relay() -> None:
            outcome: Result[Any] | MaskloopError = UnavailableError("the connection closed before the answer ended")
            try:
                with leaving, self._request(options):
                    outcome = await self._listen(await self._prepare("generate", prompt, output, options), answer)
                if leaving.cancelled_caught:
                    outcome = IncompleteError("the request was cancelled before its answer ended")
            except MaskloopError as error:
                outcome = error
            finally:
                answer.end(outcome)

        self._session.spawn(relay)
        try:
            yield await begun(answer)
        finally:
            if answer.owner.is_here:
                leaving.cancel()
                with anyio.CancelScope(shield=True):
                    await answer.wait()

    async def _listen(self, call: PreparedCall, answer: Answer) -> Result[Any]:
        """While the caller is far behind, nothing is read, and so in time the server pauses the request."""
        partials = call.partials()

        async def read(event: Json) -> Result[Any] | None:
            answer.start()
            if "chunk" in event:
                chunk = read_chunk(event["chunk"])
                answer.write(with_partial(chunk, partials(chunk.text)))
            if answer.unread >= limits.UNREAD_CHUNKS:
                answer.on_catching_up = (caught_up := asyncio.Event()).set
                await caught_up.wait()
            return read_result(event["result"]) if "result" in event else None

        return await call.with_value(await self._endpoint.listen(call.message, read, patient=self._is_patient))


def _described(model: ServedModel) -> str:
    bits = f", quantized to {model.quantize} bits" if model.quantize else ""
    return f"{model.name} (fingerprint {model.fingerprint}{bits})"
