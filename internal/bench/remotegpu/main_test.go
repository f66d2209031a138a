//go:build linux && !tutti_static

package main

import (
	"log"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/tutti/tutti/internal/buffer"
	"github.com/tutti/tutti/internal/devices"
	"github.com/tutti/tutti/internal/gpu/driver"
	"github.com/tutti/tutti/internal/gpu/gputest"
	"github.com/tutti/tutti/internal/remotegpu"
)

var fake = &gputest.Host{Kernels: map[string]gputest.Kernel{
	"spin": {Run: func(f *gputest.Fake, _ driver.Grid, params []byte, _ func(string) driver.Ptr) {
		f.Word(buffer.As[driver.Ptr](params)[0]).Add(1)
	}},
}}

func TestMain(m *testing.M) {
	if !slices.Contains(os.Args, "-role") {
		m.Run()
		return
	}
	var err error
	if own, _ := fake.Open(0); !remotegpu.Wanted() {
		err = devices.Adopt(own)
	}
	if err == nil {
		err = execute(fake, os.Args[1:], os.Stdout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

func TestEveryFigureIsMeasured(t *testing.T) {
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	var out strings.Builder
	err := execute(fake, strings.Fields("-bytes 4K -kernels 150 -trips 3 -repeats 1"), &out)
	if text := out.String(); err != nil || strings.Count(text, " met\n")+strings.Count(text, " missed\n") != 11 || strings.Contains(text, "NaN") {
		t.Errorf("%v\n%s", err, text)
	}
	t.Log("\n", &out)
}
