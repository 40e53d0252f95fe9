"""Class methods that make a new object, and that a user might expect to change an existing one."""

from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from builtins import classmethod as class_only
else:

    class class_only(classmethod):
        """A `classmethod` that refuses to be called on an instance."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return super().__get__(None, owner)
            call = f"{type(instance).__name__}.{self.__func__.__name__}"

            def refuse(*args: Any, **options: Any) -> NoReturn:
                raise TypeError(
                    f"{call} makes a new object, and neither uses nor changes the one that it was called on. "
                    f"Call it on the class, and keep the result: new = {call}(...)."
                )

            return refuse


__all__ = ["class_only"]
