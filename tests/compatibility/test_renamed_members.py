"""Subclasses written against a release may still set and override members that have since been renamed."""

from oar_runtime.compat import renamed


@renamed(least="minimum", most="maximum")
class Base:
    minimum = 2

    def maximum(self):
        return 8


def test_a_subclass_may_override_the_released_names():
    class Old(Base):
        least = 3

        def most(self):
            return super().most() + 1

    assert (Old().minimum, Old().least, Old().maximum(), Old().most()) == (3, 3, 9, 9)


def test_the_released_names_follow_a_subclass_that_uses_the_new_ones():
    class New(Base):
        def maximum(self):
            return 4

    new = New()
    new.least = 5
    assert (new.minimum, new.least, new.most(), Base().least) == (5, 5, 4, 2)
