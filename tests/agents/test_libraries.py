"""LangChain and Pydantic AI get typed values from random weights, with dates and UUIDs among them.
Both send such schemas as `strict`, so only the constraint can make the replies valid."""

import datetime
import uuid
from typing import Annotated

import pydantic
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from harness.server import Server

SAMPLING = {"seed": 1, "enable_thinking": False}


class Booking(pydantic.BaseModel):
    """A room that is booked."""

    id: uuid.UUID
    day: datetime.date
    made: datetime.datetime
    room: Annotated[str, pydantic.Field(pattern=r"^[A-Z]{2}-\d{3}$")]
    seats: Annotated[int, pydantic.Field(gt=0, le=40, multiple_of=4)]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Server("random:tiny", tmp_path_factory.mktemp("cache")) as server:
        yield server.url + "/v1"


def langchain_model(url, **settings):
    return ChatOpenAI(
        model="x", base_url=url, api_key="none", max_retries=0, extra_body=SAMPLING, **settings
    )


@pytest.mark.parametrize("responses", [False, True])
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_structured_output(url, method, responses):
    model = langchain_model(url, use_responses_api=responses)
    structured = model.with_structured_output(Booking, method=method, strict=True)
    assert isinstance(structured.invoke("Book a room."), Booking)


@pytest.mark.parametrize("responses", [False, True])
def test_langchain_tool_loop(url, responses):
    @tool
    def weekday(day: datetime.date) -> str:
        """Names the day of the week."""
        return day.strftime("%A")

    model = langchain_model(url, use_responses_api=responses).bind_tools(
        [weekday], strict=True, tool_choice="weekday"
    )
    question = HumanMessage("Which day was it?")
    reply = model.invoke([question])
    result = weekday.invoke(reply.tool_calls[0])
    assert result.content.endswith("day")
    usage = model.invoke([question, reply, result]).usage_metadata
    assert usage["input_tokens"] - usage["input_token_details"]["cache_read"] < 30  # The result.


@pytest.mark.parametrize("api", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize("output", [pydantic_ai.NativeOutput, pydantic_ai.ToolOutput])
def test_pydantic_ai(url, api, output):
    model = api("x", provider=OpenAIProvider(base_url=url, api_key="none"))
    agent = pydantic_ai.Agent(model, output_type=output(Booking, strict=True), retries=0)
    run = agent.run_sync("Book a room.", model_settings={"extra_body": SAMPLING})
    assert isinstance(run.output, Booking)
