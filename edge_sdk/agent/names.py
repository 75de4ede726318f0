"""A made-up name for a device. It is easy to say, and tells nothing about its owner."""

import hashlib

_ADJECTIVES = """
amber bold brave breezy bright calm clever cosy crisp daring eager early fancy fast gentle glad
golden grand happy honest jolly keen kind lively lucky merry mighty misty modest neat nimble noble
polite proud quick quiet rapid rosy sandy shiny silver smart snowy steady sunny swift tidy witty
""".split()  # noqa: SIM905
_ANIMALS = """
badger beaver bison camel cheetah condor cricket dolphin eagle falcon ferret finch gecko goose
hedgehog heron ibis jaguar koala lemur leopard llama lobster magpie marmot moose newt ostrich otter
owl panda parrot pelican penguin puffin rabbit raven robin salmon sparrow swan tiger toucan trout
turtle walrus wombat zebra
""".split()  # noqa: SIM905


def made_up_name(key: str) -> str:
    digest = hashlib.sha256(f"name {key}".encode()).digest()
    animal, adjective = divmod(int.from_bytes(digest), len(_ADJECTIVES))
    return f"{_ADJECTIVES[adjective]}-{_ANIMALS[animal % len(_ANIMALS)]}"
