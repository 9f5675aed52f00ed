"""From a plan or a canvas to a drawing, in which every step is in exactly one box.

figures        the boxes, and how they are put together; start here
folding        from a run's outline to a figure that fits a screen; `graph_folding` does that for a graph
sketching      the figure of a canvas that has not been sent
layout         where each part of a figure goes
painting       the figure with its steps' states, as SVG
"""
