use super::*;

#[test]
fn error_suggests_the_valid_spelling() {
    for (syntax, text, expected) in [
        (&PERIOD, "7days", "7d"),
        (&PERIOD, "1 Week", "7d"),
        (&PERIOD, "1h 30m", "90m"),
        (&PERIOD, "45", "45s"),
        (&SINGLE_UNIT_DURATION, "1h30m", "90m"),
        (&SHORT_DURATION, "1h", "60m"),
        (&SIZE, "1GB", "1G"),
        (&SIZE, "1.5 gib", "1.5Gi"),
        (&SIZE, "512m", "512Mi"),
        (&SIZE, "0.5Gi", "512Mi"),
        (&SIZE, "64KB", "64k"),
        (&SIZE, "100 B", "100"),
        (&QUANTITY, "10GB", "10G"),
        (&QUANTITY, "64mi", "64Mi"),
        (&QUANTITY, ".5", "0.5"),
        (&POINTER, "customer.id", "/customer/id"),
        (&POINTER, "$.items[0].id", "/items/0/id"),
        (&POINTER, "{.a['b']}", "/a/b"),
        (&POINTER, "a.b/c", "/a.b/c"),
        (&POINTER, "/a~b", "/a~0b"),
        (&START_POSITION, "beginning", "Beginning"),
        (&START_POSITION, "2030-01-31", "2030-01-31T00:00:00Z"),
        (&START_POSITION, "2030-01-31 09:00:00", "2030-01-31T09:00:00Z"),
        (&RESOURCE_NAME, "New_Orders", "new-orders"),
        (&URL, "auth.shop:8080/auth", "http://auth.shop:8080/auth"),
    ] {
        assert!(!syntax.matches(text), "{text}");
        let error = syntax.format_error(text);
        assert!(error.ends_with(&format!("; did you mean {expected}?")), "{error}");
    }
}

#[test]
fn error_has_no_suggestion_for_unrecognized_text() {
    for syntax in [&PERIOD, &SIZE, &QUANTITY, &START_POSITION, &NSQ_NAME, &NAMESPACE, &PEM] {
        for text in ["", "very soon", "-1 é", "é", "1e999 ß"] {
            let expected = format!("{text:?} is not {}", syntax.description);
            assert_eq!(syntax.format_error(text), expected);
        }
    }
}

#[test]
fn error_omits_a_long_value() {
    assert!(PEM.format_error("A".repeat(1000)).starts_with("the value is not PEM text"));
}
