from aria_tiny_lab.core.style import for_phone, new_figure, png


def test_a_phone_gets_the_panels_stacked_and_labelled_and_the_original_stays():
    wide, (left, right) = new_figure(2, sharey=True)
    left.plot([1, 2], label="one")
    left.set_ylabel("nats")
    wide.legend(loc="outside upper center")
    narrow = for_phone(wide)
    png(narrow)
    top, bottom = narrow.axes
    assert top.get_position().y0 > bottom.get_position().y1 and narrow.get_figwidth() < 0.6 * wide.get_figwidth()
    assert bottom.get_ylabel() == "nats" and bottom.get_yticklabels()
    assert [[text.get_text() for text in legend.get_texts()] for legend in narrow.legends] == [["one"]]
    assert len(wide.legends) == 1 and right.get_ylabel() == "" and right.get_position().x0 > left.get_position().x1
