import gc
import itertools
import subprocess
import sys
from types import SimpleNamespace

import pytest

from paddle_pp_passes.paddle_internals import patching
from paddle_pp_passes.paddle_internals.patching import Around


class User:
    pass


def adding(owner, letter):
    return lambda: [(owner, "call", Around(lambda inner: inner() + letter))]


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_patches_may_end_in_any_order(order):
    owner = SimpleNamespace(call=(original := lambda: ""))
    users, left = {letter: User() for letter in "abc"}, "abc"
    for letter, user in users.items():
        patching.hold(user, adding(owner, letter))
    for letter in order:
        assert owner.call() == left
        patching.release(users[letter])
        left = left.replace(letter, "")
    assert owner.call is original


def test_anothers_patch_outlives_ours():
    owner, user = SimpleNamespace(call=lambda: ""), User()
    patching.hold(user, adding(owner, "ours"))
    inner = owner.call
    owner.call = lambda: inner() + "theirs"
    patching.release(user)
    assert owner.call() == "theirs"


def test_a_patch_lasts_until_its_last_user_is_released_or_freed():
    owner, first, second = SimpleNamespace(call=lambda: ""), User(), User()
    patches = adding(owner, "a")
    for user in (first, first, second):
        patching.hold(user, patches)
    patching.release(first)
    assert owner.call() == "a"
    del second, user
    gc.collect()
    assert owner.call() == ""


SCRIPT = """
import gc, sys, paddle, paddle_pp_passes as pp
from paddle_pp_passes.paddle_internals.patching import Wrapper

def patched():
    modules = [m for name, m in sys.modules.items() if name.partition(".")[0] == "paddle"]
    owners = {paddle.Tensor, *modules}
    owners |= {each for m in modules for each in vars(m).values() if isinstance(each, type)}
    def is_ours(item):
        code = item.__code__.co_filename if type(item) is type(patched) else ""
        return type(item) is Wrapper or "paddle_pp_passes" in code
    return sorted(name for each in owners for name, item in vars(each).items() if is_ours(item))

class Net(paddle.nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()

def trained(**options):
    net = Net(paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4))
    optimizer = paddle.optimizer.Adam(0.1, parameters=net.parameters())
    hook = net[0].bias.register_hook(lambda gradient: gradient * 0)
    pipe = pp.Pipeline(net, optimizer, [paddle.static.InputSpec([2, 4])], **options)
    pipe.step(paddle.ones([2, 4]))
    return pipe, net, hook

assert not patched()
pp.register()
(one, net, hook), (two, *_) = trained(), trained()
pp.unregister()
one.close()
assert patched() == ["__call__", "copy_", "remove", "set_value"], patched()
del two, _
gc.collect()
assert not patched(), patched()

hook.remove()  # While nothing counts the removals.
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
pp.Pipeline(net, optimizer, [paddle.static.InputSpec([2, 4])]).step(paddle.ones([2, 4]))
assert net[0].bias.numpy().all()
"""


def test_nothing_of_paddle_stays_patched_after_its_last_user():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=170)
