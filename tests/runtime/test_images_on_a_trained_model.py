"""A trained model reads drawn receipts."""

from decimal import Decimal

import pytest

from maskloop import Runtime
from tests.conftest import needs_kernel
from tests.support import seeing
from tests.support.drawings import receipt

pytestmark = needs_kernel


@pytest.fixture(scope="module")
async def runtime():
    async with Runtime.open(seeing.real_model(), context=1024) as opened:
        yield opened


async def test_receipts_of_one_size_give_their_own_totals(runtime):
    for drawn in map(receipt, (1, 2)):
        result = await runtime.generate("What is the total?", images=[drawn.image], image_detail="low", output=Decimal)
        assert result.value == drawn.total


async def test_the_prompt_has_the_tokens_that_transformers_gives(runtime):
    from transformers import AutoProcessor

    processor, image = AutoProcessor.from_pretrained(seeing.real_model()), receipt(1).image
    for parts in ([image, "What is the total?"], ["Compare", image, "with", image.rotate(90, expand=True)]):
        messages = seeing.message(parts)
        theirs = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
        assert [runtime._intake.tokens(messages, None, {"image_detail": "high"})] == theirs
