//! A line chart over labelled categories, such as sizes, drawn as SVG.

use plotters::prelude::*;

use crate::cli::error::Result;

const FONT: (&str, u32) = ("sans-serif", 15);

pub struct Plot {
    pub title: String,
    /// The titles of the horizontal axis and the vertical axis.
    pub axes: [&'static str; 2],
    /// The labels along the horizontal axis.
    pub categories: Vec<String>,
    /// Each line has a name, and a value for each category.
    pub lines: Vec<(String, Vec<f64>)>,
}

impl Plot {
    /// Appends the SVG document to `svg`.
    pub fn draw(&self, svg: &mut String) -> Result<()> {
        let area = SVGBackend::with_string(svg, (900, 500)).into_drawing_area();
        area.fill(&WHITE)?;
        let values = self.lines.iter().flat_map(|(_, values)| values);
        let last = self.categories.len().max(2) - 1;
        let top = values.copied().fold(f64::MIN_POSITIVE, f64::max) * 1.25;
        let mut chart = ChartBuilder::on(&area)
            .caption(&self.title, ("sans-serif", 22))
            .margin(15)
            .x_label_area_size(50)
            .y_label_area_size(60)
            .build_cartesian_2d((0..last).into_segmented(), 0.0..top)?;
        let label = |at: &SegmentValue<usize>| match at {
            SegmentValue::CenterOf(at) => self.categories.get(*at).cloned().unwrap_or_default(),
            _ => String::new(),
        };
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().light_line_style(TRANSPARENT).label_style(FONT);
        mesh.x_labels(self.categories.len()).x_label_formatter(&label);
        mesh.x_desc(self.axes[0]).y_desc(self.axes[1]).draw()?;
        for (index, (name, values)) in self.lines.iter().enumerate() {
            let colour = Palette99::pick(index).filled().stroke_width(2);
            let points = (0..).map(SegmentValue::CenterOf).zip(values.iter().copied());
            chart
                .draw_series(LineSeries::new(points, colour).point_size(3))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(FONT);
        legend.background_style(WHITE.mix(0.8)).draw()?;
        Ok(area.present()?)
    }
}
