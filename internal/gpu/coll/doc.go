// Package coll lowers a collective among the ranks of a team to the moves of kernels. It only computes addresses.
package coll
