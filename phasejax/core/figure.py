"""The figure that every picture is drawn on. Importing this loads matplotlib."""

import io

from matplotlib import figure


class Figure(figure.Figure):
    """A notebook shows a plain figure only once pyplot has been used. This one shows by itself."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
