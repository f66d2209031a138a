package codec

import (
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

var codecs = []Codec{{Kind: Float16}, {Kind: BFloat16}, {Kind: TwoBit}, {Kind: TwoBit, Threshold: 0.5}, {Kind: OneBit}}

func (c Codec) roundTrip(grad, residual []float32) []float32 {
	encoded, decoded := make([]byte, c.Size(len(grad))), make([]float32, len(grad))
	c.Encode(encoded, grad, residual)
	c.Add(decoded, encoded)
	return decoded
}

func TestWhatIsSentAndWhatIsKeptAddUp(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c, n := rapid.SampledFrom(codecs).Draw(t, "codec"), rapid.IntRange(0, 2*Group+9).Draw(t, "n")
		values := rapid.SliceOfN(rapid.Float32Range(-1e5, 1e5), 13, 13)
		grad, before := slices.Repeat(values.Draw(t, "grad"), Group)[:n], slices.Repeat(values.Draw(t, "residual"), Group)[:n]
		residual := slices.Clone(before)
		for i, sent := range c.roundTrip(grad, residual) {
			if residual[i] != grad[i]+before[i]-sent {
				t.Fatalf("of %v and %v, %v is sent and %v kept", grad[i], before[i], sent, residual[i])
			}
		}
	})
}

func TestLevels(t *testing.T) {
	grad := []float32{0.5, -0.25, -3, 0.25, 6}
	for c, want := range map[Codec][]float32{
		{Kind: TwoBit, Threshold: 0.5}: {0.5, 0, -0.5, 0, 0.5},
		{Kind: TwoBit}:                 {0, 0, -4.5, 0, 4.5},
		{Kind: OneBit}:                 {2, -2, -2, 2, 2},
	} {
		if got := c.roundTrip(grad, make([]float32, 5)); !slices.Equal(got, want) {
			t.Errorf("%v sends %v, want %v", c, got, want)
		}
	}
	for kind, want := range map[Kind]int{Float16: 2048, TwoBit: 260, OneBit: 132} {
		if got := (Codec{Kind: kind}).Size(1024); got != want {
			t.Errorf("%s takes %d bytes for 1024 elements, want %d", Names[kind], got, want)
		}
	}
}

func TestAnOverflowArrivesAloneAndDoesNotLinger(t *testing.T) {
	for _, c := range codecs {
		for _, bad := range []float64{math.Inf(-1), math.NaN()} {
			grad, residual := []float32{1, float32(bad), -1.001}, make([]float32, 3)
			got := c.roundTrip(grad, residual)
			if finite(got[1]) || residual[1] != 0 || got[0]+residual[0] != grad[0] || got[2]+residual[2] != grad[2] {
				t.Errorf("%v sends %v for %v, and keeps %v", c, got, grad, residual)
			}
		}
	}
}
