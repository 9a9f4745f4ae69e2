//! Lines over a row of labelled steps, as SVG.

use plotters::prelude::*;

use crate::cli::Failure;

pub struct Plot {
    pub title: String,
    /// What the horizontal axis shows, and what the vertical one does.
    pub axes: [&'static str; 2],
    pub steps: Vec<String>,
    /// Each with its name, and a value for each step.
    pub lines: Vec<(String, Vec<f64>)>,
}

impl Plot {
    pub fn draw(&self) -> Result<String, Failure> {
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (900, 500)).into_drawing_area();
            area.fill(&WHITE)?;
            let values = self.lines.iter().flat_map(|(_, values)| values);
            let top = values.copied().fold(f64::MIN_POSITIVE, f64::max) * 1.25;
            let mut chart = ChartBuilder::on(&area)
                .caption(&self.title, ("sans-serif", 22))
                .margin(15)
                .x_label_area_size(50)
                .y_label_area_size(60)
                .build_cartesian_2d((0..self.steps.len().max(2) - 1).into_segmented(), 0.0..top)?;
            let label = |step: &SegmentValue<usize>| match step {
                SegmentValue::CenterOf(step) => self.steps.get(*step).cloned().unwrap_or_default(),
                _ => String::new(),
            };
            chart
                .configure_mesh()
                .disable_x_mesh()
                .light_line_style(TRANSPARENT)
                .x_labels(self.steps.len())
                .x_label_formatter(&label)
                .label_style(("sans-serif", 15))
                .x_desc(self.axes[0])
                .y_desc(self.axes[1])
                .draw()?;
            for (index, (name, values)) in self.lines.iter().enumerate() {
                let colour = Palette99::pick(index).filled().stroke_width(2);
                let points = (0..).map(SegmentValue::CenterOf).zip(values.iter().copied());
                chart
                    .draw_series(LineSeries::new(points, colour).point_size(3))?
                    .label(name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour));
            }
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .label_font(("sans-serif", 15))
                .background_style(WHITE.mix(0.8))
                .draw()?;
            area.present()?;
        }
        Ok(svg)
    }
}
