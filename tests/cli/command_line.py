"""What the tests of the commands assert."""


def assert_refused(done, message):
    assert isinstance(done.code, str), done
    assert message in done.code
    assert done.code.startswith("tilemm: ")
    assert "\n" not in done.code
    assert ".py:" not in done.code
